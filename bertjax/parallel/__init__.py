"""Devices, the mesh and sharding rules."""
