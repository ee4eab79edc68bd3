"""The search for a call's fastest configuration, and the results that it stores."""
