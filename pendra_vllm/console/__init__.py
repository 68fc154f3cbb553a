"""The web page. Each request is answered in one of uvicorn's threads, and shares no state."""
