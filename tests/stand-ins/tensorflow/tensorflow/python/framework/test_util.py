BASE_CLASS_USES = "nothing"
