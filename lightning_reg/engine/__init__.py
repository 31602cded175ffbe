"""What runs the regularisers inside a Trainer: the keeper, the owner of the weights and the wrapped step."""
