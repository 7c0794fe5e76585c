"""Geometry and algebra as plain frozen values: no device, no Pallas."""
