"""The integration with TRL, whose trainers compute their own head and never call the model's."""
