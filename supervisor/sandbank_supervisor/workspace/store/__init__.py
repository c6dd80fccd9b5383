"""File contents and trees, stored by their hash in a bare git repository of our own."""
