"""The bundled nets, and making any net from its name."""
