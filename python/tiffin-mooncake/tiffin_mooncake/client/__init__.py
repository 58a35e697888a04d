"""What a client does around the data calls, which are in C++."""
