import time

print("step 1")
time.sleep(60)
