"""The torch and Triton implementations of the operators, and backend selection."""
