"""The training engines that `attach` can drive."""
