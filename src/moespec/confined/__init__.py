"""Running the programs that come with a model, which are not trusted, under limits on time and memory."""
