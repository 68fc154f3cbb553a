"""What the connector and the keeper cost on a GPU host. Only the hardware is modelled."""
