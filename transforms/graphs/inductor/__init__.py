"""Our back end in front of Inductor, and a fix to one of Inductor's own passes."""
