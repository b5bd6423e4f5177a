"""The task that tags each word."""
