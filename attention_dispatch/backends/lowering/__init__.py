"""What adapters share: it turns a request into the few kinds of call that kernels take."""
