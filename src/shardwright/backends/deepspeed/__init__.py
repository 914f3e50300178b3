"""A live DeepSpeed engine. Only this package imports DeepSpeed or uses its private names."""
