"""`farl demo`: three tiny models whose mechanism is known, and their audits side by side."""
