"""Where a job's communication goes: `recorder` runs on each rank, and `report` puts their recordings together."""
