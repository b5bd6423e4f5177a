"""The scheduler: one Ray actor that starts queued jobs on gangs and sees them to their end."""
