"""A camera's early exits: a frame is still, its boxes follow their pixels, or the detector looks at regions of it."""
