"""The regularisers as Lightning callbacks. Import them from `lightning_reg`."""
