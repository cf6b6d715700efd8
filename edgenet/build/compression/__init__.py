"""Makes a model faster and its tokens smaller, with int8 and bottlenecks."""
