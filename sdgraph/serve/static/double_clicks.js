// Makes a double click on a button count as one click. Its second click would repeat the action, or hit another button
// or another picture that the first click has put there.

const [LONGEST_GAP, LARGEST_MOVE] = [500, 4]; // milliseconds and pixels
let last = null;

function ignoreSecondClick(event) {
  if (event.detail === 0) return; // the click came from the keyboard
  const isSoon = last !== null && event.timeStamp - last.timeStamp < LONGEST_GAP;
  const isRepeat = isSoon && Math.hypot(event.clientX - last.clientX, event.clientY - last.clientY) <= LARGEST_MOVE;
  last = event;
  if ((isRepeat || event.detail > 1) && event.target.closest("button, .button")) {
    event.preventDefault();
    event.stopPropagation();
  }
}

document.addEventListener("click", ignoreSecondClick, true);
document.addEventListener("input", () => (last = null), true);
// A held Enter key would press a button again and again, or send the form.
document.addEventListener("keydown", (event) => {
  if (event.repeat && event.key === "Enter" && !event.target.matches("textarea")) event.preventDefault();
});
