"""Every option, declared once. Words, job files and keywords become typed, frozen records."""
