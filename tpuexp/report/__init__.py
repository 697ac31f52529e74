"""What the user sees: terminal output, advice, the live dashboard and the HTML reports."""
