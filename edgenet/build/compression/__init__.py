"""Making a model quicker and its tokens smaller: int8 and bottlenecks."""
