name: quickstart
