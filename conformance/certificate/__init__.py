"""Certificates: the report, its folder, and checking them without the hardware."""
