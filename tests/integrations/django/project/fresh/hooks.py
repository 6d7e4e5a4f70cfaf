print("the hooks are imported")
