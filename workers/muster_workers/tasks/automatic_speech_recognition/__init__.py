"""The task that transcribes speech."""
