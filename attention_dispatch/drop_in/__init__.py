"""Other attention libraries' functions, with their signatures and conventions, on the provider in force."""
