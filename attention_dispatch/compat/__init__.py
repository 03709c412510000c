"""What rests on private names of torch and Triton, and the names that stored files hold."""
