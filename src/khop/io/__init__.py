"""Readers and writers of file formats, and the limits on input size."""
