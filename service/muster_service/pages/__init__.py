"""The jobs page. It is rendered here, calls the API's own functions, and loads nothing from elsewhere."""
