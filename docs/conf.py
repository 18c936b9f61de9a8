project = "bindlaunch"
exclude_patterns = ["_build"]
highlight_language = "text"
