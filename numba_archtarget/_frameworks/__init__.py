"""Makes a user's kernel an operation of PyTorch or of JAX. Each library is imported only when it is asked for."""
