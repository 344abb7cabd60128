"""The kernels, behind one protocol, and the choice among them."""
