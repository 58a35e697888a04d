"""The client's set-up and shutdown. Its data calls are implemented in C++."""
