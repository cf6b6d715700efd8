"""Students: tiny networks that learn a model's answers on one camera's footage, and become its bundle's stage 0."""
