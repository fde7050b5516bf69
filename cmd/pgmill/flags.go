package main

import (
	"errors"
	"strconv"
	"strings"
	"time"
)

// given is an argument that must not be empty, so that an unset shell variable
// cannot widen what a command acts on.
type given string

func (g *given) UnmarshalText(text []byte) error {
	if len(text) == 0 {
		return errors.New("is empty")
	}
	*g = given(text)
	return nil
}

// age is a positive duration, which may also be written in whole days.
type age time.Duration

func (a *age) UnmarshalText(text []byte) error {
	spelled := string(text)
	if number, ok := strings.CutSuffix(spelled, "d"); ok {
		if days, err := strconv.ParseUint(number, 10, 32); err == nil {
			spelled = strconv.FormatUint(24*days, 10) + "h"
		}
	}
	d, err := time.ParseDuration(spelled)
	if err != nil || d <= 0 {
		return errors.New("must be a duration above zero, such as 90s, 12h or 30d")
	}
	*a = age(d)
	return nil
}
