"""How one input is divided into players, and what stands in for a masked one."""
