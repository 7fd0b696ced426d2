"""The JSON files that define the operators and the stored formats."""
