package main

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestFindsAFaultInATestsFunction(t *testing.T) {
	assert.NoError(t, check([]string{"./testdata/broken"}))
	assert.ErrorContains(t, check([]string{"-tags", "broken", "./testdata/broken"}), "broken_test.go:5:26: cannot use size")
}
