from resources import run

from worker.deploy.sagemaker.delete import *

if __name__ == "__main__":
    run(main)
