#!/bin/bash
cd $1
rm $(ls -t | tail -n +$2)
