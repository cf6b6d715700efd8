"""A model as it is stored: the manifest, its files, and how a picture becomes the first tensor."""
