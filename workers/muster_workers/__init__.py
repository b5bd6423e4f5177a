"""What runs on a rank: the kinds of job, and the gangs, storage and models under them."""
