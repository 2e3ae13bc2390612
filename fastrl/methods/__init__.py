"""What only one way of training needs: the sources, losses, evaluators and stages that it gives the loop."""
