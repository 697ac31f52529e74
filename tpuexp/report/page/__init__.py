"""`report.html`: Plotly figures in Jinja templates."""
