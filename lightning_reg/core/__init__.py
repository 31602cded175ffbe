"""What every layer speaks through: the three contracts, errors, argument checks and stored formats."""
