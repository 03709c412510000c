"""One adapter a file: why it declines a request, and how it runs one."""
