"""The series: editing, checking, staging and moving patches/."""
