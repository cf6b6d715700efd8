"""Running a model: the engine, what the answers mean, and how a model is cut into stages."""
