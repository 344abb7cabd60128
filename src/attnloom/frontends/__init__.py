"""Each framework's arrays, autograd and compilers. A module here is imported when its first array is seen."""
